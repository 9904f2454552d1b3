"""What each GPU kernel computes. A kernel is a Python function of (builder, work-item, schedule, arguments).

An array's last stride is the one that vectors run along. On a real GPU a vector has one lane.
"""
