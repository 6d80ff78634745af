from cubepy.cli import main

main(prog_name="cubepy")
