document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const response = await fetch("/api/login", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ token: document.querySelector("input").value }),
  }).catch(() => null);
  if (response?.ok) return location.reload();
  document.querySelector("output").textContent = response
    ? "That is not the token."
    : "No answer. Check the connection.";
};
