from clearline.cli.app import main

main()
