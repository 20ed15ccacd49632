"""Where the server is and who we are: kubeconfig, credentials, TLS and proxies."""

from controllerkit.client.config._adopted import config_loader
from controllerkit.client.config._credentials import Headers, Identity, header_text
from controllerkit.client.config._loader import Config, load_config

__all__ = ["Config", "Headers", "Identity", "config_loader", "header_text", "load_config"]
