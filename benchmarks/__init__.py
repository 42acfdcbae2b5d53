"""The pytest-benchmark suites, and what runs them."""
