from controllerkit.cli import main

main(prog_name="controllerkit")
