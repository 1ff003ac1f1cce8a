from tuneyard.cli.main import main

main()
