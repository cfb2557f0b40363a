"""Tables written as text, and the spreadsheets that are read by the same rules."""
