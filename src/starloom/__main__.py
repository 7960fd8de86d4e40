from starloom.cli.main import main

main()
