from gpuprof_daemon.main import main

main()
