"""Running on another machine over SSH: the connection, the environment, the files and the job."""
