from leveret.cli.main import main

main(prog_name="leveret")
