"""What every layer needs: errors, compiled kernels, threads and limits."""
