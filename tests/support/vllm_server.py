"""A server on loopback that follows vLLM's documented protocol, over plain transformers. It is not vLLM."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.testing.server import Response, ScriptedServer


class VllmServer(ScriptedServer):
    def __init__(self, folder, *, gives_scores=True, truncates=False, **options):
        super().__init__(str, **options)
        self.network = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.tokenizer, self.context = AutoTokenizer.from_pretrained(folder), 512
        self.gives_scores, self.truncates, self.paths = gives_scores, truncates, []

    def respond(self, path, headers, body):
        routes = {
            "/tokenize": self._tokenize,
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._chat,
        }
        if path not in routes:
            return super().respond(path, headers, body)
        if self.key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {self.key}":
            return Response.error(401, "Unauthorized")
        with self._lock:
            self.paths.append(path)
            self.received.append((headers, body))
            return self.fault(len(self.paths), body) or Response(200, routes[path](body))

    def _tokenize(self, body):
        if "messages" in body:
            options = {"add_generation_prompt": body.get("add_generation_prompt", True), "return_dict": False}
            ids = self.tokenizer.apply_chat_template(
                body["messages"], **options, **body.get("chat_template_kwargs", {})
            )
        else:
            ids = self.tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        return {"count": len(ids), "max_model_len": self.context, "tokens": ids, "token_strs": None}

    def _generate(self, ids, body):
        new = self.network.generate(torch.tensor([ids]), max_new_tokens=body["max_tokens"])[0, len(ids) :].tolist()
        reason = "stop" if new[-1] == self.tokenizer.eos_token_id else "length"
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(new), "total_tokens": len(ids) + len(new)}
        return self.tokenizer.decode(new, skip_special_tokens=True), {"index": 0, "finish_reason": reason}, usage

    def _chat(self, body):
        text, choice, usage = self._generate(self._tokenize(body)["tokens"], body)
        choice["message"] = {"role": "assistant", "content": text}
        return {"model": self.model, "choices": [choice], "usage": usage}

    def _complete(self, body):
        ids = body["prompt"][-4:] if self.truncates else body["prompt"]
        text, choice, usage = self._generate(ids, body)
        choice |= {"text": text, "prompt_logprobs": None}
        if body.get("prompt_logprobs") is not None and self.gives_scores:
            scores = self.network(torch.tensor([ids])).logits[0].log_softmax(-1)
            choice["prompt_logprobs"] = [None] + [
                {
                    str(one): {"logprob": float(row[one]), "rank": int((row >= row[one]).sum()), "decoded_token": ""}
                    for one in (token, *row.topk(body["prompt_logprobs"]).indices.tolist())
                }
                for token, row in zip(ids[1:], scores, strict=False)
            ]
        return {"model": self.model, "choices": [choice], "usage": usage}
