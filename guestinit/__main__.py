from guestinit.cli import main

main()
