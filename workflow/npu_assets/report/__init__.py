"""What users read about builds: report.html, comparisons, and estimates of size and speed."""
