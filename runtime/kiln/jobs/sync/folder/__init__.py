"""--sync for a command or a study, whose progress is a folder of files and not a step."""
