groups:
  - name: torchkiln
    rules:
      - alert: KilnGpuIdle
        expr: avg_over_time(kiln_gpu_utilization_ratio[5m]) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is idle."
          fix: Check whether the run waits for data, or uses fewer GPUs than you pay for.

      # The ten-minute minimum has risen twice in a row, fast enough to fill the memory within six hours.
      - alert: KilnMemoryGrowing
        expr: |
          min_over_time(kiln_container_memory_used_bytes[10m])
            > 1.01 * min_over_time(kiln_container_memory_used_bytes[10m] offset 10m)
          and min_over_time(kiln_container_memory_used_bytes[10m] offset 10m)
            > 1.01 * min_over_time(kiln_container_memory_used_bytes[10m] offset 20m)
          and predict_linear(kiln_container_memory_used_bytes[20m], 6 * 3600) > kiln_container_memory_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The memory of {{ $labels.instance }} keeps growing, and will be full within six hours."
          fix: Look for a memory leak, such as a list or cache that grows with every step or sample.

      - alert: KilnGpuMemoryGrowing
        expr: |
          min_over_time(kiln_gpu_memory_used_bytes[10m])
            > 1.01 * min_over_time(kiln_gpu_memory_used_bytes[10m] offset 10m)
          and min_over_time(kiln_gpu_memory_used_bytes[10m] offset 10m)
            > 1.01 * min_over_time(kiln_gpu_memory_used_bytes[10m] offset 20m)
          and predict_linear(kiln_gpu_memory_used_bytes[20m], 6 * 3600) > kiln_gpu_memory_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The memory of GPU {{ $labels.gpu }} on {{ $labels.instance }} will be full within six hours."
          fix: The run's log says whether it is a leak or fragmentation.

      - alert: KilnNoProgress
        expr: time() - kiln_train_progress_timestamp_seconds > 15 * 60
        labels: {severity: critical}
        annotations:
          summary: "The run on {{ $labels.instance }} has finished no step or validation for 15 minutes."
          fix: Read its log. If it hangs, stop it, and run the same command to resume from the checkpoint.
