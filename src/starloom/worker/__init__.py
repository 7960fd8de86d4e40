"""The processes of an attempt: a launcher, and the workers that it starts and watches."""
