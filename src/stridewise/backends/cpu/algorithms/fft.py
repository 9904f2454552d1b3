def can_run(windows):
    return False
