// The search engine, Lunr, reads - + : ^ ~ as operators, so it fails on a flag or a pasted error message.
// MkDocs sends each query to a web worker, which is the one place to turn them into spaces.
{
  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (message) {
    post.call(this, message.query ? { query: message.query.replace(/[-+:^~\\]/g, " ") } : message);
  };
}
