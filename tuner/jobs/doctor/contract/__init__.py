"""What every family owes its callers. The doctor and the tests hold it to the same inputs."""
