from leveret.cli.ctl.main import main

main()
