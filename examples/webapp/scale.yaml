apiVersion: web.example.com/v1
kind: WebApp
metadata: {name: shop}
spec: {image: "nginx:2", secretName: keys, replicas: 3}
