from fairdyn.cli.main import main

main(prog_name="fairdyn")
