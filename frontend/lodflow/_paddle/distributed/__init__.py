"""`paddle.distributed`, whose `launch` starts a script's trainers."""
