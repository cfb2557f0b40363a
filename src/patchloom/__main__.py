from patchloom.cli import main

main()
