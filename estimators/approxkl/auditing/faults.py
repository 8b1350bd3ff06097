from approxkl.auditing.findings import Finding as Finding  # MOVED
