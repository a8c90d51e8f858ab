"""Where files lie, on this machine or in an object store, and the state that a job resumes from."""
