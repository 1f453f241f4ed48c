from gpuprof_client.cli import main

main()
