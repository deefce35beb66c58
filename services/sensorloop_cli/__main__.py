from sensorloop_cli.main import main

main()
