"""shop.py SECONDS: a Flask application under gunicorn, with a client that keeps it busy."""

import http.client
import json
import os
import signal
import socket
import sqlite3
import sys
import time

import flask
import gunicorn.app.base

app = flask.Flask("shop")
PAGE = "<ul>{% for name, price in rows %}<li>{{ name|title }}: {{ price }}{% endfor %}</ul>"


def load_items(count: int) -> list[tuple[str, int]]:
    database = sqlite3.connect(":memory:")
    database.execute("create table items (name, price)")
    rows = ((f"item {number}", number * 7 % 100) for number in range(count))
    database.executemany("insert into items values (?, ?)", rows)
    return database.execute("select * from items order by price").fetchall()


@app.get("/page/<int:count>")
def page(count: int) -> str:
    return str(flask.render_template_string(PAGE, rows=load_items(count)))


@app.post("/cart")
def cart() -> flask.Response:
    return flask.jsonify(sorted(flask.request.get_json(), key=lambda item: int(item[1])))


class Server(gunicorn.app.base.BaseApplication):
    def load_config(self) -> None:
        self.cfg.set("bind", f"fd://{listener.fileno()}")
        self.cfg.set("workers", 2)
        self.cfg.set("threads", 4)
        self.cfg.set("loglevel", "error")

    def load(self) -> flask.Flask:
        return app


listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
server = os.fork()
if server == 0:
    Server().run()
client = http.client.HTTPConnection(*listener.getsockname())
body = json.dumps(load_items(50))
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    client.request("GET", "/page/100")
    client.getresponse().read()
    client.request("POST", "/cart", body, {"Content-Type": "application/json"})
    client.getresponse().read()
client.close()
os.kill(server, signal.SIGTERM)
os.wait()
