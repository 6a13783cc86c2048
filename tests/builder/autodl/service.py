"""A fake AutoDL API on loopback, with its documented replies, paging and errors."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN, PASSWORD = "t0ken-of-mine", "r00t-password"
_PAGE = 2
_NEXT = {"starting": "running", "shutting_down": "shutdown"}


class Refused(Exception):
    pass


@dataclass
class Service:
    url: str = ""
    free: set = field(default_factory=lambda: {"4090D", "h800"})
    balance: int = 50_000
    instances: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    lost_replies: list = field(default_factory=list)
    lost_requests: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    """Pairs of a call and a code, each for one request."""
    after: dict = field(default_factory=dict)
    """By call: what happens before its reply is sent."""

    def add(self, name, status, gpu="4090D"):
        self.instances.append({"uuid": f"pro-{len(self.calls)}-{len(self.instances)}", "name": name, "status": status})
        self.instances[-1] |= {"gpu": gpu, "root_password": PASSWORD}
        return self.instances[-1]["uuid"]

    def bodies(self, call):
        return [body for name, body in self.calls if name == call]

    def answer(self, method, call, body):
        if method != ("GET" if call in ("status", "snapshot") else "POST"):
            raise Refused("RequestParameterIsWrong", "wrong method")
        match call:
            case "balance":
                return {"assets": self.balance}
            case "gpu_stock":
                return [{"RTX 4090": {"idle_gpu_num": len(body["region_sign"]), "total_gpu_num": 99}}]
            case "images":
                rows = [{"image_uuid": "image-new", "name": body["image_name"]} for body in self.bodies("save")]
                return {"list": rows, "max_page": 1}
            case "list":
                start, pages = (body["page_index"] - 1) * _PAGE, -(-len(self.instances) // _PAGE)
                return {"list": self.instances[start : start + _PAGE], "max_page": pages}
            case "create":
                if not {"req_gpu_amount", "expand_system_disk_by_gb", "image_uuid", "cuda_v_from"} <= body.keys():
                    raise Refused("RequestParameterIsWrong", "参数错误")
                self._require_free(body["gpu_spec_uuid"])
                return self.add(body["instance_name"], "starting", body["gpu_spec_uuid"])
        return self._of_one(call, body, next(each for each in self.instances if each["uuid"] == body["instance_uuid"]))

    def _of_one(self, call, body, instance):
        status = instance["status"]
        match call, status:
            case "status", _:
                instance["status"] = _NEXT.get(status, status)
                return status
            case "snapshot", _:
                price = {"h800": 8880}.get(instance["gpu"], 1980)
                return {"payg_price": price, "ssh_command": "ssh -p 2222 root@host.invalid", "root_password": PASSWORD}
            case "power_on", "shutdown" if body["payload"] == "gpu":
                self._require_free(instance["gpu"])
                instance["status"] = "starting"
            case "power_off", "running":
                instance["status"] = "shutting_down"
            case "release", "shutdown" | "create_failed":
                self.instances.remove(instance)
            case "save", "shutdown":
                return {"image_uuid": "image-new"}
            case _:
                raise Refused("RequestParameterIsWrong", f"it is {status}")
        return None

    def _require_free(self, gpu):
        if gpu not in self.free:
            raise Refused("InternalError", "当前算力规格暂无库存")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        service, address = self.server.service, urlsplit(self.path)
        assert address.path.startswith("/api/v1/dev/")
        call = "images" if address.path.endswith("private/list") else address.path.rpartition("/")[2]
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = dict(parse_qsl(address.query)) if self.command == "GET" else json.loads(sent or b"{}")
        service.calls.append((call, body))
        if call in service.lost_requests:
            return service.lost_requests.remove(call)
        try:
            if self.headers["Authorization"] != TOKEN:
                raise Refused("AuthorizeFailed", f"bad token {self.headers['Authorization']}")
            for refusal in [each for each in service.refusals if each[0] == call][:1]:
                service.refusals.remove(refusal)
                raise Refused(refusal[1], "服务正忙，请稍后再试")
            reply = {"code": "Success", "msg": "", "data": service.answer(self.command, call, body)}
        except Refused as refusal:
            reply = dict(zip(("code", "msg"), refusal.args, strict=True))
        service.after.get(call, list)()
        if call in service.lost_replies:
            return service.lost_replies.remove(call)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
        return None

    do_POST = do_GET


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.service = Service(f"http://127.0.0.1:{server.server_port}/api/v1/dev/")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.service
        finally:
            server.shutdown()
