"""Side-by-side timings and the evidence in the docs. Run each as python -m benchmarks.NAME."""
