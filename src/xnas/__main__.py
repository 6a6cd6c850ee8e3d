from xnas.cli import main

main()
