"""Generic report blocks, and their rendering as HTML, terminal output, plots and CSV."""
