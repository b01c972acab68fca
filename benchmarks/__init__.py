"""Speed and quality measurements. Each module is one command: `python -m benchmarks.<name>`."""
