import { session } from "./lib/api.js";
import { useStore } from "./lib/store.js";
import { html, render } from "./lib/ui.js";
import { Login } from "./pages/login.js";
import { Shell } from "./shell.js";

function App() {
  const token = useStore(session);
  return token ? html`<${Shell} key=${token} />` : html`<${Login} />`;
}

render(html`<${App} />`, document.getElementById("app"));
