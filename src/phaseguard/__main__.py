from phaseguard.cli import main

main()
