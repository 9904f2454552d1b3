"""A lock that `fork` waits for.

A child has only the thread that forked. If another was importing a module or running a compiler just then,
the child inherits locks that nobody will release. So both are done with this lock held.
"""

import os
import threading

postponed = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release
    )
