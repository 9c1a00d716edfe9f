"""Where and how a call runs: device, threads, cluster, memory budget, logs."""
