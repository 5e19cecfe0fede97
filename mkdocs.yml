site_name: safefetch
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [unpack_typeddict]
            filters: public
            inherited_members: false
            merge_init_into_class: true
            separate_signature: false
            show_bases: true
            show_root_heading: true
            show_source: false
nav:
  - Start here: index.md
  - Fetching:
      - fetching.md
      - policy.md
      - headers.md
      - errors.md
      - recipes.md
      - responses.md
      - upstream-proxy.md
      - testing.md
  - Guarding the code you have:
      - transports.md
      - requests.md
      - aiohttp.md
      - other-libraries.md
      - sockets.md
      - forms.md
      - httpcore.md
  - Agents:
      - reader.md
      - hidden-text.md
      - mcp.md
      - exec.md
  - The sandbox:
      - sandbox.md
      - sandbox-cells.md
      - sandbox-network.md
      - sandbox-limits.md
      - sandbox-setup.md
      - service.md
      - remote-sandbox.md
      - service-api.md
      - service-kubernetes.md
  - The egress proxy:
      - deployment.md
      - proxy.md
      - proxy-traffic.md
      - proxy-embedding.md
  - Background:
      - threat-model.md
      - comparison.md
      - performance.md
      - architecture.md
  - reference.md
