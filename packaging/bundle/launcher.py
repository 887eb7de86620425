# The installer puts the interpreter's line above this.
import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(os.path.realpath(__file__)), "lib"))

from guestinit.__main__ import main

main()
