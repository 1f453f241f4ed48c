apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpuprof
spec:
  selector:
    matchLabels:
      gpuprof: enabled
  podMetricsEndpoints:
    - port: gpuprof
      interval: 15s
