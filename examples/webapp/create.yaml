apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {TOKEN: only-a-sample}
---
apiVersion: web.example.com/v1
kind: WebApp
metadata: {name: shop}
spec: {image: "nginx:1", secretName: keys, port: 8080}
