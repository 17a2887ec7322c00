"""`asrloss compare`: runs side by side, as a table, as CSV and as an HTML report."""
