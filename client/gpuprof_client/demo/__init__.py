"""`gpuprof-ctl demo`: a real job, a real daemon and the real commands."""
