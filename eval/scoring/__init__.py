"""From replies and timings to scores, tables and plots."""
