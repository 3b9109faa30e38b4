from cognition_protocols.cli.main import main

main()
