"""What an experiment keeps: its configuration, records, folder and spreadsheets."""
