from steplens.cli.main import main

main()
