from edge.commands.cli import main

main()
