"""client.py ADDRESS MODULE ARGUMENT...: have the server run a module as this process would."""

import marshal
import os
import socket
import sys

address, *command = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(address)
    socket.send_fds(connection, [b"streams"], [0, 1, 2])
    connection.sendall(marshal.dumps((command, os.getcwd(), dict(os.environ))))  # noqa: PTH109
    status = connection.recv(1)
sys.exit(status[0] if status else "The warm process died.")
