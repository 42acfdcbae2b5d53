"""The pytest-benchmark suites: a front over `linearbench.running`."""
