"""Read CSV, XLSX and JSON tables as people save them, and write tables that spreadsheets open safely."""
