from stridec.cli import main

main(prog_name="stridec")
